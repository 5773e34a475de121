"""Tables, charts, reports and GPU calibration, computed from the records of finished runs."""
