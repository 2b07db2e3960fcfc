/* Cores differ in speed: by design on phones and boards, and by their neighbours in the cloud. A loop
 * that has only one part for each thread is cut by how fast each has lately been. */
enum { MOST_MEMBERS = 64, LEAST_PACED = 200000 /* of work; a shorter loop tells nothing */ };

typedef struct {
    int count, edges[MOST_MEMBERS + 1];
    struct {
        _Alignas(64) double seconds; /* of its part in the last loop, or 0 if another took that */
        double share;
    } members[MOST_MEMBERS];
} Pace;

/* Small differences are noise, and equal parts fit the tiles best. */
static void cut_by_pace(Pace *pace, int count) {
    int is_even = 1;
    for (int i = 0; i < count; i++) {
        if (pace->count != count) pace->members[i].share = 1.0 / count;
        is_even &= fabs(pace->members[i].share * count - 1) < 0.06;
    }
    pace->count = count;
    double sum = 0;
    for (int i = 0; i < count; sum += is_even ? 1.0 / count : pace->members[i].share, i++) pace->edges[i] = sum * WHOLE;
    pace->edges[count] = WHOLE;
}

static void learn_pace(Pace *pace) {
    double speeds[MOST_MEMBERS], total = 0;
    for (int i = 0; i < pace->count; i++) {
        if (pace->members[i].seconds <= 0) return;
        total += speeds[i] = (pace->edges[i + 1] - pace->edges[i]) / pace->members[i].seconds;
    }
    /* None falls below a quarter of an equal share, so that each can show when it is fast again. */
    for (int i = 0; i < pace->count; i++) speeds[i] = fmax(speeds[i] / total, 0.25 / pace->count);
    total = 0;
    for (int i = 0; i < pace->count; i++) total += speeds[i];
    for (int i = 0; i < pace->count; i++) pace->members[i].share += (speeds[i] / total - pace->members[i].share) / 4;
}
