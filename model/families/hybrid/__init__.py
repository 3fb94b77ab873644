"""The decoders that have recurrent layers beside attention, and so keep a state for each sequence."""
