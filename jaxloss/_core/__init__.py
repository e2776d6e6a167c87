"""The maths, each piece written once. Nothing here imports from the rest of the package."""
