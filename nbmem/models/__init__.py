"""One folder for each family of models. A family knows no technique."""
