from support import figures


def test_every_variant_is_drawn_however_many_there_are():
    variants = ["vanilla", "gated", "topk", "jumprelu", "fifth", "sixth"]
    saes = [dict(variant=v, attribute="io", cosine=0.5, chosen_agnostic=1) for v in variants]
    lines = [
        line for line in figures.draw_figure3(saes).axes[0].lines if line.get_label() in variants
    ]
    assert len({line.get_color() for line in lines}) == 6


def test_figure_1_plots_accuracy_against_magnitude():
    row = dict(cross_section="si_out", attribute="pos", method="gated", regime="aware")
    row |= dict(accuracy=0.8, accuracy_low=0.7, accuracy_high=0.9, magnitude=0.3)
    no_edit = row | dict(method="no_edit", regime="any", accuracy=0.2)
    [line, point] = figures.draw_figure1([no_edit, row]).axes[0].lines
    assert list(line.get_xdata()) == [0.2, 0.2]
    assert point.get_xydata().tolist() == [[0.8, 0.3]]
    assert figures.get_paper_scores(row) == [0.88, 0.57]


def test_coincident_agnostic_and_aware_markers_are_both_visible():
    row = dict(cross_section="si_out", attribute="pos", method="gated", regime="agnostic")
    row |= dict(accuracy=0.8, accuracy_low=0.7, accuracy_high=0.9, magnitude=0.3)
    rows = [row | dict(method="no_edit", regime="any"), row, row | dict(regime="aware")]
    _, ring, square = figures.draw_figure1(rows).axes[0].lines
    assert ring.get_markerfacecolor() == "none"
    assert ring.get_markersize() - ring.get_markeredgewidth() > 2**0.5 * square.get_markersize()
