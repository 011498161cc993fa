"""LoRA adapters: from a PEFT folder to a slot on the device."""
