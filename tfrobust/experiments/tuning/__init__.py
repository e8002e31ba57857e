"""A search over a method's options. The only user of KerasTuner."""
