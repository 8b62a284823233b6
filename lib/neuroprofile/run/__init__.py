"""Settings, the run folder, papermill and sweeps."""
