"""Knowledge distillation: training a student on a teacher model's outputs, with or without labels.

`wrapper.Distillation` adds a teacher to any task, and `binding` lists the steps that it takes.
Hinton et al. 2015, "Distilling the Knowledge in a Neural Network".
"""
