"""The attention library's suite: the same seeded cases on every back end. See __main__.py."""
