"""Running a PyTensor graph on many particles. Nothing here knows of time."""
