"""The samples that torch ships for its own tests."""

import functools

import torch


@functools.cache
def samples_of(kind):
    flags = torch.backends.__allow_nonbracketed_mutation_flag  # torch's test code freezes flags
    from torch.testing._internal import common_methods_invocations, common_modules, hop_db

    torch.backends.__dict__["m"].__allow_nonbracketed_mutation_flag = flags
    return {
        "operators": common_methods_invocations.op_db,
        "modules": common_modules.module_db,
        "higher-order": hop_db.hop_db,
    }[kind]
