"""SGLang imports it for audio."""
