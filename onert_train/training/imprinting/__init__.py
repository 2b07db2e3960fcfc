"""Weight imprinting: adds classes to a classifier without samples of its old classes.

The new rows of the last layer are computed from the frozen backbone's features. The idea is that of
Qi et al. 2018, "Low-Shot Learning with Imprinted Weights". There a row is a class's mean feature
vector; here it is fitted by softmax regression against synthetic negatives.
"""
