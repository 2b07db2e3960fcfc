"""Chooses the learning rate, schedule and head stage if the user gives no learning rate."""
