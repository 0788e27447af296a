"""The kinds of experiment, each a module or package with a `KIND`, and the life that they share."""
