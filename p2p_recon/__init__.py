"""A peer-to-peer gossip simulator for clients that learn class prototypes.

The command line, the scenario keys and the run folder are public. The modules are internal.
"""

__version__ = "0.1.0"
