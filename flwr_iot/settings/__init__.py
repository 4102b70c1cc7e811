"""What the user typed, the presets, and the settings that they come to. `config` loads no heavy library."""
