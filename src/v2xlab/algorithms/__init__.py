"""The `Algorithm` protocol and the built-in learning algorithms."""

# The built-in algorithms register first, so that they never replace a user's of the same name.
from v2xlab.algorithms import registry as registry
