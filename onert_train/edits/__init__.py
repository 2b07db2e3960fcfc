"""Private. From a model to a changed model or its file, and which of its constants train."""
