"""The ways to look into features and rankings: audits, explanations, profiles and literal inputs."""
