"""The functions that a subject's construction may call, as source: a reproducer holds those that it uses."""

from collections.abc import Mapping

HELPERS: Mapping[str, str] = {
    "with_keys": '''
def with_keys(groups, **keys):
    """Parameter groups with these keys, where they have none of their own."""
    groups = list(groups)
    if not (groups and isinstance(groups[0], dict)):
        groups = [{"params": groups}]
    return [{**keys, **group} for group in groups]
''',
    "with_names": '''
def with_names(params, prefix="layers"):
    """As `named_parameters()` gives them, also inside groups."""
    return [
        {**x, "params": with_names(x["params"], f"{prefix}.{i}")}
        if isinstance(x, dict)
        else (f"{prefix}.{i}.weight", x)
        for i, x in enumerate(params)
    ]
''',
    "as_layers": '''
def as_layers(params):
    """A model with one layer for each parameter, which is that layer's weight."""
    model, empty = torch.nn.Sequential(), dict(bias=False, device="meta")
    for p in params:
        if p.dim() == 2:
            model.append(torch.nn.Linear(p.shape[1], p.shape[0], **empty))
        elif 3 <= p.dim() <= 5:
            convolution = getattr(torch.nn, f"Conv{p.dim() - 2}d")
            model.append(convolution(p.shape[1], p.shape[0], p.shape[2:], **empty))
        else:
            model.append(torch.nn.LayerNorm(p.shape, **empty))
        model[-1].weight = p
    return model
''',
    "build_in_groups": '''
def build_in_groups(factory, cls, groups, /, **options):
    """Gives the factory plain tensors, and divides the groups that it makes as `groups` are divided."""
    if not isinstance(groups[0], dict):
        return factory(cls, groups, **options)

    def make(made, *arguments, **keywords):
        made, divided = list(made), []
        for theirs in made if isinstance(made[0], dict) else [{"params": made}]:
            members = list(theirs["params"])
            for ours in groups:
                if shared := [p for p in members if any(p is q for q in ours["params"])]:
                    divided.append({**ours, **theirs, "params": shared})
        return cls(divided, *arguments, **keywords)

    return factory(make, [p for group in groups for p in group["params"]], **options)
''',
    "add_as_factory": '''
def add_as_factory(optimizer, factory, cls, group, /, **options):
    """Adds the group's tensors with the keys that the factory gives them, before or after it builds."""
    seen = []

    def make(made, *arguments, **keywords):
        made = list(made)
        made = made if isinstance(made[0], dict) else [{"params": made}]
        given = [{**x, "params": list(x["params"])} for x in made]
        built = cls([{**group, **x} for x in given], *arguments, **keywords)
        seen.extend((x, dict(y), y) for x, y in zip(given, built.param_groups))
        return built

    factory(make, group["params"], **options)
    for given, before, after in seen:
        later = {key: x for key, x in after.items() if key not in before or before[key] is not x}
        if given["params"]:
            optimizer.add_param_group({**group, **given, **later})
''',
}
