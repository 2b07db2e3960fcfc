"""Private. From a model's state and a task to a new state: the learner, and the run around it."""
