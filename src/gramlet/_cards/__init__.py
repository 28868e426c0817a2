"""Model cards, which make each folder that gramlet writes fit to share on the Hub."""
