"""The names that SGLang imports in any case. It does without the rest."""
