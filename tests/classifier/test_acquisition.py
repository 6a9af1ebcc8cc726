import numpy as np
from helpers import needs

acquisition = needs("bssl_kit.classifier.acquisition", "classifier")

CLUSTERS = np.repeat([[0.0], [10], [20], [30]], 350, axis=0) + np.linspace(0, 1, 1400)[:, None]


def test_a_table_with_no_label_is_asked_about_once_in_each_cluster():
    assert sorted(acquisition.first_rows(CLUSTERS, 3, [0]) // 350) == [1, 2, 3]
    assert len(acquisition.first_rows(np.tile([[1.0], [2]], (9, 1)), 5)) == 2


def test_a_batch_by_score_is_not_one_question_repeated():
    picks = acquisition.top_spread(CLUSTERS, CLUSTERS[:1], np.linspace(1, 2, 1400), 2)
    assert picks[0] == 1399 and picks[1] < 1050
