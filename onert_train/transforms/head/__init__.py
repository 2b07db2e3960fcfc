"""Head surgery: change the number of classes that a model predicts.

`replace` gives the model a freshly initialized head, `extend` appends classes to the trained head,
and `resize` updates the shapes in the operators after the head. `detector` does both for a
detector's several heads, with the help of `channels`.
"""
