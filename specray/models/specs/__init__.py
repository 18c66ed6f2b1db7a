"""What a config says about a model, as plain data.

The Router unpickles these, and must import neither torch nor transformers to do so. That is why
the specs of mixers and MLPs are here, and not beside their code.
"""
