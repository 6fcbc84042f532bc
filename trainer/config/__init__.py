"""The settings as frozen data classes, with their loading, validation and resolution."""
