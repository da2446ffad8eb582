#!/usr/bin/env bash
# ADAS's Tables 4 and 5 on real frames and two CPU cores: multi_target.sh in OUT/seed_N, and more rows with its settings.
#   for seed in 0 1 2; do SEED=$seed bash recipes/ablation_adas.sh DATA OUT; done
# Seed 0 comes first: it makes the translations that all seeds share, and the rows that have one seed.
source "$(dirname "$0")/setup.sh"
ALL=$OUT arguments=("$DATA" "$OUT/seed_$SEED")
if [ "$SEED" != 0 ]; then arguments+=("$ALL/seed_0/mtdt"); fi
source "$CODE/recipes/multi_target.sh" "${arguments[@]}"

run adas_bars.py "${bars[@]}" "${off[@]}" --out "$OUT/translations_trained"
without_bars upper_bound_trained --translated "$T" "$K" "${rare[@]}"  # the targets' true labels
for row in translations upper_bound; do statistics "$OUT/$row" "$T" "$K"; done

if [ "$SEED" = 0 ]; then
    tool batch_norm --frames 24 --model "$OUT/source_only" --data "$T" "$K" --out "$OUT/adabn"
    without_bars no_rare_classes --source "$S"
    tool colour_transfer --source "$S" --target "$T" --out "$OUT/recoloured/camvid"
    tool colour_transfer --source "$S" --target "$K" --out "$OUT/recoloured/kitti"
    without_bars colour_trained --translated "$OUT/recoloured/camvid" "$OUT/recoloured/kitti" "${rare[@]}"
    run adas_bars.py "${bars[@]}" --no-bars-source --out "$OUT/bars_target_trained"
    run adas_bars.py "${bars[@]}" --no-bars-target --out "$OUT/bars_source_trained"
    run adas_bars.py "${bars[@]}" --head-lr-factor 60 --out "$OUT/fast_head_trained"
    for row in colour bars_target bars_source fast_head; do statistics "$OUT/$row" "$T" "$K"; done
    tool filters bars --model "$OUT/adas_trained" --generated "$MTDT/camvid" --target "$T"
fi

tool table "$ALL"/seed_* --data "${tests[@]}" "$(dataset camvid:day-test)" --mean-of 2 --per-class \
    --rows source_only no_rare_classes adabn colour translations bars_source bars_target adas fast_head upper_bound \
    translations_trained adas_trained --margins adas translations --margins adas source_only \
    --margins upper_bound translations --margins upper_bound source_only --margins adas_trained translations_trained
