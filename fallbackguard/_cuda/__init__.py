"""The device's side: its error flag, the launch watch, the driver, generators and copies."""
