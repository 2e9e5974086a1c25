"""Safe and correct generation, by steering attention heads."""
