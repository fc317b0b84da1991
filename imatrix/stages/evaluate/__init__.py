"""How far quantized models' predictions are from their base's."""
