from .particle_filter import ParticleFilter as ParticleFilter
