"""From a model as it is published to a folder of quantized ones."""
