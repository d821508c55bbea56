"""Path loss, vehicle blockage, shadowing and fast fading."""
