"""What the model is shown: the prompt, skills, compaction, and the one conversion of history."""
