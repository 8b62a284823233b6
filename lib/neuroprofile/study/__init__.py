"""Settings, the run folder, notebook execution, the report and sweeps."""
