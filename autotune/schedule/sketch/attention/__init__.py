"""The rule that finds a product, a softmax and a product in a definition, and gives them to an attention core.

`softmax` matches the mathematics with the help of `algebra`, and `masks` turns conditions into bounds on the keys.
`problems` picks the axes and operands that a core needs, and `rules` puts the result in a draft.
"""
