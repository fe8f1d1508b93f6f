"""Replacing and releasing a model's weights while it is served."""
