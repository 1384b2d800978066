package main

import (
	"os"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"
)

// job and measured mirror Job and Measured in benches/src.
type job struct {
	URL          string  `json:"url"`
	Namespace    string  `json:"namespace"`
	Scenario     string  `json:"scenario"`
	Messages     int     `json:"messages"`
	PayloadBytes int     `json:"payload_bytes"`
	Rate         float64 `json:"rate"`
	Fills        bool    `json:"fills"`
}

type measured struct {
	MsgsPerSec      float64   `json:"msgs_per_sec"`
	CPUUsPerMsg     float64   `json:"cpu_us_per_msg"`
	PeakMemoryBytes *float64  `json:"peak_memory_bytes"`
	LatencyMs       []float64 `json:"latency_ms"`
}

func (j job) warmUp() int { return (j.Messages + 9) / 10 }
func (j job) total() int  { return j.warmUp() + j.Messages }

// due is when a timed message should be sent.
func (j job) due(start time.Time, number int) time.Time {
	return start.Add(time.Duration(float64(number-j.warmUp()) / j.Rate * 1e9))
}

type mark struct {
	time time.Time
	cpu  time.Duration
}

func now() mark {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return mark{time.Now(), time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}
}

func (m mark) until(end mark, messages int) measured {
	result := measured{
		MsgsPerSec:  float64(messages) / end.time.Sub(m.time).Seconds(),
		CPUUsPerMsg: float64((end.cpu - m.cpu).Microseconds()) / float64(messages),
	}
	// Only Linux has this file.
	status, _ := os.ReadFile("/proc/self/status")
	if found := regexp.MustCompile(`VmHWM:\s*(\d+)`).FindSubmatch(status); found != nil {
		peak := must(strconv.ParseFloat(string(found[1]), 64)) * 1024
		result.PeakMemoryBytes = &peak
	}
	return result
}

// tally counts each message once, and times those after the warm-up.
type tally struct {
	job                job
	lock               sync.Mutex
	seen               []bool
	count              int
	start, end         mark
	warmedUp, complete chan struct{}
	pacedFrom          time.Time
	latencies          []time.Duration
}

func newTally(j job) *tally {
	return &tally{job: j, seen: make([]bool, j.total()), warmedUp: make(chan struct{}), complete: make(chan struct{})}
}

func (t *tally) startPace() time.Time {
	t.lock.Lock()
	defer t.lock.Unlock()
	t.pacedFrom = time.Now()
	return t.pacedFrom
}

// add gives whether this was the message's first attempt.
func (t *tally) add(number int) bool {
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.seen[number] {
		return false
	}
	t.seen[number] = true
	if !t.pacedFrom.IsZero() {
		t.latencies = append(t.latencies, time.Since(t.job.due(t.pacedFrom, number)))
	}
	switch t.count++; t.count {
	case t.job.warmUp():
		t.start = now()
		close(t.warmedUp)
	case t.job.total():
		t.end = now()
		close(t.complete)
	}
	return true
}

func (t *tally) measured() measured {
	<-t.complete
	result := t.start.until(t.end, t.job.Messages)
	if len(t.latencies) > 0 {
		slices.Sort(t.latencies)
		for _, share := range []float64{0.5, 0.99, 0.999} {
			latency := t.latencies[int(float64(len(t.latencies))*share)]
			result.LatencyMs = append(result.LatencyMs, latency.Seconds()*1e3)
		}
	}
	return result
}
