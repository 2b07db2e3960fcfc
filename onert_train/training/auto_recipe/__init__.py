"""Chooses the learning rate, schedule and head stage if the user gives no learning rate.

The head stage is the optional epochs before the main ones, in which only the last layer trains.
"""
