/* Stands in for NVIDIA's library: a machine with two cards, of which the second trains. */
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
enum { OTHER = 1, CARD, SLICE };
#define ANSWER(out, value) \
    if (card != CARD || strstr(getenv("NVML_REFUSES"), __func__)) return NOT_SUPPORTED; \
    *(out) = (value); return OK

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = atoi(getenv("NVML_CARDS")); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) {
    *card = index + 1 == atoi(getenv("NVML_CARDS")) ? CARD : OTHER;
    return OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, long *card) {
    *card = uuid[0] == 'M' ? SLICE : CARD;
    return strcmp(uuid, getenv("NVML_UUID")) ? NOT_FOUND : OK;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long slice, long *card) { *card = CARD; return OK; }

int nvmlDeviceGetUtilizationRates(long card, unsigned *percent) { ANSWER(percent, 97); }
int nvmlDeviceGetPowerUsage(long card, unsigned *milliwatts) { ANSWER(milliwatts, 312500); }
int nvmlDeviceGetTemperature(long card, int sensor, unsigned *degrees) { ANSWER(degrees, 88); }
int nvmlDeviceGetClockInfo(long card, int kind, unsigned *mhz) { ANSWER(mhz, kind == 1 ? 990 : 1); }
int nvmlDeviceGetMaxClockInfo(long card, int kind, unsigned *mhz) { ANSWER(mhz, 1980); }
/* Idle, an application's clock setting, the power cap, and heat. */
int nvmlDeviceGetCurrentClocksEventReasons(long card, long long *bits) { ANSWER(bits, 0x47); }
int nvmlDeviceGetCurrentClocksThrottleReasons(long card, long long *bits) { ANSWER(bits, 0x03); }
