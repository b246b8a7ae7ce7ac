"""What the tests share: devices, references, layouts and the measure of accuracy."""
