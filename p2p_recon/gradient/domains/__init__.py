"""pFedDIL and its baselines: what a client does with one domain after another.

A method holds models and trains them. How they travel is the business of `rounds/`.
"""
