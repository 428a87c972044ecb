"""The prompts on which the commands measure a model: built in, or from the user's file."""
