"""Turns workdirs into a leaderboard, figures and a page."""
