"""What a recipe needs and costs on H100s, by arithmetic."""
