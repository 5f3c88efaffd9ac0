from inference import *  # noqa: F403
