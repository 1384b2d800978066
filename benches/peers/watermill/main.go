// Runs one benchmark job with Watermill on RabbitMQ.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
)

// A channel carries one unconfirmed publish, and a subscription one message, at a time.
const (
	channels      = 256
	subscriptions = 4
	prefetch      = 500
)

type reading struct {
	Number int    `json:"number"`
	Text   string `json:"text"`
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func queue(j job) string { return j.Namespace + "--readings--bench--main" }

func config(j job) amqp.Config {
	config := amqp.NewDurableQueueConfig(j.URL)
	// These are the arguments of the queue, which exists already.
	config.Queue.Arguments = map[string]any{
		"x-queue-type":     "quorum",
		"x-delivery-limit": int64(1<<31 - 1),
		"x-overflow":       "reject-publish",
	}
	config.Publish.ConfirmDelivery = true
	config.Publish.ChannelPoolSize = channels
	config.Consume.Qos.PrefetchCount = prefetch
	return config
}

// publish ends when all are confirmed. With a start time, it keeps to the job's rate.
func publish(publisher message.Publisher, j job, from, to int, start time.Time) {
	text := strings.Repeat("x", j.PayloadBytes-len(`{"number":100000,"text":""}`))
	numbers, senders := make(chan int, channels), sync.WaitGroup{}
	for range channels {
		senders.Go(func() {
			for number := range numbers {
				next := message.NewMessage(watermill.NewUUID(), must(json.Marshal(reading{number, text})))
				next.Metadata = message.Metadata{
					"ce-dataversion": "1",
					"ce-source":      "/bench",
					"ce-specversion": "1.0",
					"ce-time":        time.Now().UTC().Format("2006-01-02T15:04:05.000Z"),
					"ce-type":        "bench.reading",
					"content-type":   "application/json",
				}
				check(publisher.Publish(queue(j), next))
			}
		})
	}
	for number := from; number < to; number++ {
		if !start.IsZero() {
			time.Sleep(time.Until(j.due(start, number)))
		}
		numbers <- number
	}
	close(numbers)
	senders.Wait()
}

func consume(j job) *tally {
	counted := newTally(j)
	handle := func(received *message.Message) error {
		if received.Metadata.Get("ce-type") != "bench.reading" {
			log.Fatal("another type")
		}
		var decoded reading
		check(json.Unmarshal(received.Payload, &decoded))
		if counted.add(decoded.Number) && j.Scenario == "retry_mix" && decoded.Number%100 == 0 {
			// It comes back at once: the Retry middleware would hold up the subscription.
			return errors.New("as planned")
		}
		return nil
	}
	subscriber := must(amqp.NewSubscriber(config(j), watermill.NopLogger{}))
	router := must(message.NewRouter(message.RouterConfig{}, watermill.NopLogger{}))
	for index := range subscriptions {
		router.AddConsumerHandler(strconv.Itoa(index), queue(j), subscriber, handle)
	}
	go func() { check(router.Run(context.Background())) }()
	return counted
}

func measure(j job) measured {
	if !j.Fills && j.Scenario != "publish" && j.Scenario != "latency" {
		return consume(j).measured()
	}
	publisher := must(amqp.NewPublisher(config(j), watermill.NopLogger{}))
	publish(publisher, j, 0, j.warmUp(), time.Time{})
	if j.Scenario == "latency" {
		counted := consume(j)
		<-counted.warmedUp
		publish(publisher, j, j.warmUp(), j.total(), counted.startPace())
		return counted.measured()
	}
	start := now()
	publish(publisher, j, j.warmUp(), j.total(), time.Time{})
	return start.until(now(), j.Messages)
}

func main() {
	// The heap is small, so the default would collect very often.
	debug.SetGCPercent(400)
	time.AfterFunc(10*time.Minute, func() { log.Fatal("the run did not end") })
	var j job
	check(json.Unmarshal([]byte(os.Getenv("FERRYBUS_BENCH_JOB")), &j))
	check(json.NewEncoder(os.Stdout).Encode(measure(j)))
}
