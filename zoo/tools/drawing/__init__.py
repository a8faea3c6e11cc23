"""Pictures of a launch that need no plotting library, and what they share with those in plots/."""
