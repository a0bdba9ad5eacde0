"""Pictures of a pattern. Figures are built without pyplot, so no window opens and nothing global changes."""

from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch.nn.functional import adaptive_avg_pool1d, pad

from flexdkv.pattern.rule import Pattern

_KEPT = "#1f5fa8"
_SHADES = LinearSegmentedColormap.from_list("kept", ["#f1f3f6", _KEPT])
_DISTANCE = "distance from the end of the context, in tokens"
_MAX_COLUMNS = 1024


def retention_figure(pattern: Pattern, name: str, context: int) -> Figure:
    """What each head keeps of `context` tokens, with the share kept by layer and by distance beside it."""
    # A few tokens stand for each column, so that a long context needs no float for every token.
    columns = min(context, _MAX_COLUMNS)
    bins = pattern.token_bins(context).flip(0)[:: max(1, context // (8 * _MAX_COLUMNS))]
    layers = [
        adaptive_avg_pool1d(pad(bits, (0, 1), value=True)[:, bins].float(), columns).numpy()
        for bits in pattern.bits
    ]
    rows = [head for layer in layers for head in layer]

    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplot_mosaic("ML\nD.", width_ratios=(5, 1), height_ratios=(4, 1))
    heads, by_layer, by_distance = axes["M"], axes["L"], axes["D"]
    share = pattern.kept_share(context)
    figure.suptitle(f"{name}: {share:.0%} of the cache stays at {context:,} tokens", parse_math=False)

    extent = (0, context, pattern.layers - 0.5, -0.5)
    heads.imshow(rows, _SHADES, vmin=0, vmax=1, aspect="auto", extent=extent, interpolation_stage="data")
    heads.set_title("kept tokens (dark), one row per KV head", fontsize="medium")
    heads.set_ylabel(f"layer ({pattern.kv_heads} KV heads each)")
    heads.yaxis.set_major_locator(MaxNLocator(integer=True))
    heads.tick_params(labelbottom=False)

    by_layer.sharey(heads)
    by_layer.barh(range(pattern.layers), [layer.mean() for layer in layers], color=_KEPT)
    by_layer.set_title("by layer", fontsize="medium")
    by_layer.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    by_layer.tick_params(labelleft=False)

    by_distance.sharex(heads)
    edges = [context * column / columns for column in range(columns + 1)]
    by_distance.stairs(sum(rows) / len(rows), edges, fill=True, color=_KEPT)
    by_distance.set(xlabel=_DISTANCE, ylabel="by distance", xlim=extent[:2], ylim=(0, 1))
    by_distance.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def retrieval_figure(pattern: Pattern, name: str) -> Figure:
    """Retrieval scores: each query head's mean, and the profile over distance of the strongest heads."""
    if pattern.retrieval is None:
        raise ValueError("this pattern holds no retrieval scores")
    retrieval = pattern.retrieval.float().numpy()  # [layers, query heads, bins]
    strength = retrieval.mean(-1)
    distances = [pattern.recent + pattern.block * (index + 0.5) for index in range(retrieval.shape[-1])]
    strongest = (-strength).argsort(axis=None)[:6].tolist()

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    figure.suptitle(f"{name}: how often a head attends to the token being retrieved", parse_math=False)
    halves = figure.add_gridspec(1, 2, width_ratios=(1, 2))
    left, right = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    means = left.subplots()
    left.colorbar(means.imshow(strength, _SHADES, vmin=0, aspect="auto"), label="mean score")
    means.set(xlabel="query head", ylabel="layer")
    for axis in (means.xaxis, means.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    profiles = right.subplots(len(strongest), sharex=True, sharey=True, squeeze=False)[:, 0]
    for profile, index in zip(profiles, strongest, strict=True):
        layer, head = divmod(index, strength.shape[1])
        profile.fill_between(distances, retrieval[layer, head], step="mid", color=_KEPT, linewidth=0)
        profile.set_ylabel(f"layer {layer}\nhead {head}", rotation=0, ha="right", va="center")
    profiles[-1].set(xlabel=_DISTANCE, ylim=(0, 1), xlim=(0, pattern.length))
    return figure
