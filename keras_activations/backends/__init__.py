"""How values leave a step on each framework. Importing this package loads none of them."""
