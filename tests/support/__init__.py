"""What the Python tests share. tests/conftest.py offers most of it as fixtures."""
