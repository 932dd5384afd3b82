"""Skills as files: folders with a SKILL.md, in the Agent Skills convention. `context/skills.py` puts them to use."""
