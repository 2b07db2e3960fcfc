"""The `Callback` interface, and the callbacks for logging, early stopping and the best epoch."""
