"""Settings, the folder of a run or an audit, and papermill."""
